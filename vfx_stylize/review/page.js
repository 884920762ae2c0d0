"use strict";

const queryElement = (selector) => document.querySelector(selector);
const shot = JSON.parse(queryElement("#data").textContent);
const frames = shot.frames;
const lastIndex = frames.length - 1;

const STATES = {
  finished: "",
  stale: "Stale: a run would make this frame again",
  missing: "Missing: this frame has not been written",
  unreadable: "Unreadable: this frame's file is damaged",
};
const METRICS = {
  style: {
    title: "Style",
    help: "Distance to the style, relative to the source's. Lower is closer.",
    emptyText: "There is no style image to measure against.",
    minRange: [0, 1],
    format: (value) => value.toFixed(2),
  },
  flicker: {
    title: "Flicker",
    help: "The fraction of the change that does not follow the flow. Lower is steadier.",
    emptyText: "Needs two consecutive changed frames.",
    minRange: [0, 0.5],
    format: (value) => value.toFixed(2),
  },
  mass: {
    title: "Mass",
    help: "Change relative to the source.",
    emptyText: "No frame has any mass.",
    minRange: [-0.01, 0.01],
    format: (value) => `${value >= 5e-5 ? "+" : ""}${Number((100 * value).toFixed(2))}%`,
  },
  time: {
    title: "Time",
    help: "Compute time per frame.",
    emptyText: "The run left no timings.",
    minRange: [0, 0.1],
    format: formatDuration,
  },
};

let currentIndex = 0;
let animationRequest = null;
const frameListeners = [];

// Text from the shot only ever reaches the page through textContent.
function appendElement(parent, tag, attributes = {}, text = "") {
  const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
  const child = parent.appendChild(document.createElementNS(namespace, tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return child;
}

function formatDuration(seconds) {
  const [amount, unit] = seconds >= 6000 ? [seconds / 3600, "h"] : seconds >= 1000 ? [seconds / 60, "min"] : [seconds, "s"];
  return `${Number(amount.toPrecision(3))} ${unit}`;
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Calls `callback` with the pointer's horizontal position in `element`, from 0 to 1, while it is dragged.
function addDragListener(element, callback) {
  const onMove = (event) => {
    const box = element.getBoundingClientRect();
    if (element.hasPointerCapture(event.pointerId)) callback(clamp((event.clientX - box.left) / box.width, 0, 1));
  };
  element.addEventListener("pointerdown", (event) => {
    element.setPointerCapture(event.pointerId);
    onMove(event);
  });
  element.addEventListener("pointermove", onMove);
}

function formatFrameRanges(state) {
  const runs = [];
  frames.forEach((frame, index) => {
    if (frame.state !== state) return;
    if (frames[index - 1]?.state === state) runs.at(-1)[1] = frame.number;
    else runs.push([frame.number]);
  });
  return runs.map((run) => run.join("\u2013"));
}

function renderSummary() {
  document.title = queryElement("#title").textContent = shot.title;
  const facts = { ...shot.facts };
  for (const state of Object.keys(STATES)) {
    const count = frames.filter((frame) => frame.state === state).length;
    const runs = formatFrameRanges(state);
    const summary = runs.slice(0, 4).join(", ") + (runs.length > 4 ? ", \u2026" : "");
    const text = state === "finished" ? `${count} of ${frames.length} finished` : `${count} ${state}: ${summary}`;
    if (count || state === "finished") appendElement(queryElement("#states"), "li", { class: state }, text);
    if (count) facts[state[0].toUpperCase() + state.slice(1)] = runs.join(", ");
  }
  for (const [list, pairs] of Object.entries({ facts, settings: shot.settings, defaults: shot.defaults })) {
    for (const [name, value] of Object.entries(pairs)) {
      appendElement(queryElement(`#${list}`), "dt", {}, name);
      appendElement(queryElement(`#${list}`), "dd", {}, value);
    }
  }
  for (const note of shot.notes) appendElement(queryElement("#notes"), "li", {}, note);
  for (const frame of frames) appendElement(queryElement("#strip"), "span", { class: frame.state });
  if (shot.style_picture) {
    queryElement("#style img").src = shot.style_picture;
    queryElement("#style").hidden = false;
  }
}

// Returns round tick values that cover `low` to `high`, in at most five steps.
function computeTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => (high - low) / (factor * power) <= 4.001);
  const [first, final] = [Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)];
  return Array.from({ length: final - first + 1 }, (_, index) => (first + index) * step);
}

function renderPlot(name, metric) {
  const card = appendElement(queryElement("#plots"), "div", { class: "plot", id: `plot-${name}` });
  appendElement(card, "h2", {}, metric.title);
  const readout = appendElement(card, "output", { "aria-live": "off" });
  const values = frames.map((frame) => frame[name]);
  const validValues = values.filter((value) => value !== null);
  const total = validValues.reduce((sum, value) => sum + value, 0);
  const worst = validValues.reduce((extreme, value) => (Math.abs(value) > Math.abs(extreme) ? value : extreme), validValues[0]);
  appendElement(card, "p", {}, metric.help);
  if (!validValues.length) return appendElement(card, "p", { class: "empty" }, metric.emptyText);
  const overall = name === "time" ? `${formatDuration(total)} in all` : `Mean ${metric.format(total / validValues.length)}`;
  const isConstant = validValues.every((value) => metric.format(value) === metric.format(worst));
  const peak = `; worst ${metric.format(worst)}, at frame ${frames[values.indexOf(worst)].number}`;
  card.lastChild.textContent += ` ${overall}${isConstant ? "" : peak}.`;

  const area = appendElement(card, "div", { class: "area" });
  const svg = appendElement(area, "svg", { role: "img", "aria-label": `${metric.title} of each frame` });
  const ticks = computeTicks(Math.min(...metric.minRange, ...validValues), Math.max(...metric.minRange, ...validValues));
  const getPercent = (index) => (lastIndex ? (100 * clamp(index, 0, lastIndex)) / lastIndex : 50);
  const x = (index) => `${getPercent(index)}%`;
  const y = (value) => `${(100 * (ticks.at(-1) - value)) / (ticks.at(-1) - ticks[0])}%`;
  for (const tick of ticks) {
    appendElement(svg, "line", { class: "rule", x1: 0, x2: "100%", y1: y(tick), y2: y(tick) });
    appendElement(svg, "text", { x: -8, y: y(tick), dy: 4, "text-anchor": "end" }, metric.format(tick));
  }
  frames.forEach((frame, index) => {
    if (frame.state !== "finished") {
      const width = `${getPercent(index + 0.5) - getPercent(index - 0.5)}%`;
      appendElement(svg, "rect", { class: `band ${frame.state}`, x: x(index - 0.5), width, height: "100%" });
    }
    if (index % Math.ceil(frames.length / 6) === 0) {
      appendElement(svg, "text", { x: x(index), y: "100%", dy: 15, "text-anchor": "middle" }, frame.number);
    }
    const [before, value] = [values[index - 1] ?? null, values[index]];
    if (value === null) return;
    appendElement(svg, "circle", { class: "point", cx: x(index), cy: y(value), r: frames.length > 60 ? 1 : 2 });
    if (before !== null) appendElement(svg, "line", { class: "trace", x1: x(index - 1), y1: y(before), x2: x(index), y2: y(value) });
  });
  const cursor = appendElement(svg, "line", { class: "cursor", y1: 0, y2: "100%" });
  frameListeners.push(() => {
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(currentIndex));
    readout.textContent = values[currentIndex] === null ? "\u2013" : metric.format(values[currentIndex]);
  });
  addDragListener(area, (fraction) => seekFrame(Math.round(fraction * lastIndex)));
}

function showFrame(index) {
  currentIndex = (index + frames.length) % frames.length;
  const frame = frames[currentIndex];
  queryElement("#before img").src = frame.before;
  queryElement("#after img").hidden = !frame.after;
  if (frame.after) queryElement("#after img").src = frame.after;
  Object.assign(queryElement("#warning"), { hidden: !STATES[frame.state], className: frame.state, textContent: STATES[frame.state] });
  queryElement("#number").textContent = `Frame ${frame.number}`;
  queryElement("#scrub").value = currentIndex;
  for (const listener of frameListeners) listener();
}

function seekFrame(index) {
  pausePlayback();
  showFrame(index);
}

function pausePlayback() {
  cancelAnimationFrame(animationRequest);
  animationRequest = null;
  queryElement("#play").textContent = "Play";
}

// Playback slows down rather than drop frames, which would hide flicker.
function togglePlayback() {
  if (animationRequest !== null) return pausePlayback();
  let shownTime = performance.now();
  const onAnimationFrame = (now) => {
    const period = 1000 / (shot.fps * queryElement("#speed").value);
    if (now - shownTime >= period) {
      shownTime = Math.max(shownTime + period, now - period);
      showFrame(currentIndex + 1);
    }
    animationRequest = requestAnimationFrame(onAnimationFrame);
  };
  animationRequest = requestAnimationFrame(onAnimationFrame);
  queryElement("#play").textContent = "Pause";
}

function setLayout(mode) {
  queryElement("#stage").dataset.mode = mode;
  for (const button of queryElement("#modes").children) button.setAttribute("aria-pressed", button.dataset.mode === mode);
}

function toggleFullscreen() {
  if (document.fullscreenElement) document.exitFullscreen();
  else queryElement("#player").requestFullscreen();
}

const KEYS = {
  " ": togglePlayback,
  arrowleft: () => seekFrame(currentIndex - 1),
  arrowright: () => seekFrame(currentIndex + 1),
  home: () => seekFrame(0),
  end: () => seekFrame(lastIndex),
  s: () => setLayout("side"),
  w: () => setLayout("wipe"),
  b: () => setLayout("before"),
  a: () => setLayout("after"),
  f: toggleFullscreen,
};

document.addEventListener("keydown", (event) => {
  const action = KEYS[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
// Some browsers click a focused button on the space bar's keyup.
document.addEventListener("keyup", (event) => event.key === " " && event.preventDefault());
queryElement("#play").onclick = togglePlayback;
queryElement("#previous").onclick = KEYS.arrowleft;
queryElement("#next").onclick = KEYS.arrowright;
queryElement("#full").onclick = toggleFullscreen;
queryElement("#scrub").max = lastIndex;
queryElement("#scrub").oninput = (event) => seekFrame(Number(event.target.value));
for (const button of queryElement("#modes").children) button.onclick = () => setLayout(button.dataset.mode);
addDragListener(queryElement("#stage"), (fraction) => {
  if (queryElement("#stage").dataset.mode === "wipe") queryElement("#stage").style.setProperty("--wipe", `${100 * fraction}%`);
});

renderSummary();
for (const [name, metric] of Object.entries(METRICS)) renderPlot(name, metric);
setLayout("side");
showFrame(Math.max(0, frames.findIndex((frame) => frame.after)));
