"""Readers that parse each scheduler's job file as that scheduler would, into the commands that its workers run.

`rule` is the source and destination of a path mapping rule on the farm. Tractor's rules are in the job file.
"""

import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import yaml

from conftest import require_executable

DEADLINE_JOB_KEYS = {
    "Plugin",
    "BatchName",
    "Name",
    "Comment",
    "Frames",
    "ChunkSize",
    "Priority",
    "Pool",
    "Group",
    "LimitGroups",
}


@dataclass
class Step:
    name: str
    commands: list
    dependency: str | None
    gpu: bool


def read_openjd(file, rule=None):
    from openjd.model import StepParameterSpaceIterator, SymbolTable, create_job, decode_job_template
    from openjd.sessions import PathMappingRule

    def map_parameter(parameter):
        if rule and parameter.type.name == "PATH":
            path_format = "POSIX" if rule[0].startswith("/") else "WINDOWS"
            fields = {"source_path_format": path_format, "source_path": rule[0], "destination_path": rule[1]}
            return PathMappingRule.from_dict(fields).apply(path=parameter.value)[1]
        return parameter.value

    template = decode_job_template(template=yaml.safe_load(file.read_text("utf-8")))
    assert not template.parameterDefinitions
    steps = []
    for step in create_job(job_template=template, job_parameter_values={}).steps:
        action, commands = step.script.actions.onRun, []
        assert action.cancelation.mode == "NOTIFY_THEN_TERMINATE"
        for task in StepParameterSpaceIterator(space=step.parameterSpace):
            symbols = SymbolTable(source={f"Task.Param.{name}": map_parameter(item) for name, item in task.items()})
            commands.append([argument.resolve(symtab=symbols) for argument in (action.command, *action.args)])
        amounts = (step.hostRequirements and step.hostRequirements.amounts) or ()
        gpu = any(amount.name == "amount.worker.gpu" and amount.min == 1 for amount in amounts)
        steps.append(Step(step.name, commands, step.dependencies and step.dependencies[0].dependsOn, gpu))
    return steps


def read_deadline_info(file):
    """Return the job info and the plug-in info of each job."""
    lines = file.read_text("utf-8").splitlines()
    assert lines[:2] == ["-SubmitMultipleJobs", "-dependent"]
    assert set(lines[2::3]) == {"-job"}
    return [
        [dict(line.split("=", 1) for line in Path(part).read_text("utf-8").splitlines()) for part in parts]
        for parts in zip(lines[3::3], lines[4::3], strict=True)
    ]


def read_deadline(file, rule=("", "")):
    steps = []
    for job, plugin in read_deadline_info(file):
        assert set(job) <= DEADLINE_JOB_KEYS
        assert (job["Plugin"], job["ChunkSize"], plugin["ShellExecute"]) == ("CommandLine", "1", "False")
        commands = []
        for frame in _parse_frame_range(job["Frames"]):
            line = re.sub(r"<(START|END)FRAME(%\d+)?>", str(frame), plugin["Arguments"].replace(*rule))
            line = line.replace("<QUOTE>", '"')
            # Windows and Unix split a line differently at these, and the first two would be more of Deadline's tags.
            assert not re.search(r"[<>\\'%$]", line)
            commands.append([plugin["Executable"].replace(*rule), *shlex.split(line)])
        name = job["Name"].removeprefix(f"{job['BatchName']}: ")
        steps.append(Step(name, commands, steps[-1].name if steps else None, "Group" in job))
    return steps


TRACTOR_OPERATORS = r"""
proc emit {args} {puts [lmap word $args {string cat x [binary encode hex [encoding convertto utf-8 $word]]}]}
proc check_options {options known} {dict for {name value} $options {if {$name ni $known} {error "no option $name"}}}
proc Job {args} {
    check_options $args {-title -priority -dirmaps -serialsubtasks -subtasks}
    emit job {*}[dict remove $args -subtasks]
    if {[dict exists $args -dirmaps]} {foreach rule [dict get $args -dirmaps] {emit rule {*}$rule}}
    eval [dict get $args -subtasks]
}
proc Task {args} {
    check_options $args {-title -subtasks -cmds}
    if {[dict exists $args -cmds]} {return [eval [dict get $args -cmds]]}
    emit stage [dict get $args -title]
    eval [dict get $args -subtasks]
}
proc RemoteCmd {words args} {
    check_options $args {-service -tags}
    emit options {*}$args
    emit command {*}$words
}
"""


def evaluate_tractor_script(file):
    """Evaluate the script in Tcl, and return each operator call with its arguments."""
    script = f"{TRACTOR_OPERATORS}\nif {{[catch {{source -encoding utf-8 {{{file}}}}} e]}} {{puts stderr $e; exit 1}}"
    tclsh = require_executable("Tcl", "tclsh", "Install the tcl package")
    output = subprocess.run([tclsh], input=script, capture_output=True, text=True, check=True).stdout
    return [[bytes.fromhex(argument[1:]).decode() for argument in line.split()] for line in output.splitlines()]


def _apply_dirmaps(argument, rules):
    """A blade maps the text from an argument's first %D( to its last parenthesis, by the first rule that matches."""
    if not (match := re.fullmatch(r"(.*?)%D\((.+)\)(.*)", argument)):
        return argument
    mapped = (
        new + match[2].removeprefix(old) for old, new, zone in rules if zone == "NFS" and match[2].startswith(old)
    )
    return match[1] + next(mapped, match[2]) + match[3]


def read_tractor(file):
    assert file.read_text("utf-8").startswith("##AlfredToDo 3.0\n")
    steps, rules = [], []
    for kind, *arguments in evaluate_tractor_script(file):
        if kind == "job":
            assert arguments[-2:] == ["-serialsubtasks", "1"]
        elif kind == "rule":
            rules.append(arguments)
        elif kind == "stage":
            steps.append(Step(arguments[0], [], steps[-1].name if steps else None, False))
        elif kind == "options":
            steps[-1].gpu = "gpu" in arguments[1].split(" && ")
        else:
            arguments = [_apply_dirmaps(argument, rules) for argument in arguments]
            # Tractor substitutes at these, and reads a newline as a blank.
            assert not re.search(r"[%$~\n]", "".join(arguments))
            steps[-1].commands.append(arguments)
    return steps


def read_opencue(file):
    spec = ElementTree.fromstring(file.read_text("utf-8"))
    dependencies = {item.findtext("deplayer"): item for item in spec.iter("depend")}
    assert all(item.get("type") == "LAYER_ON_LAYER" for item in dependencies.values())
    steps = []
    for layer in spec.iter("layer"):
        name, commands = layer.get("name"), []
        assert all(re.fullmatch(r"[\w.]{3,}", item, re.ASCII) for item in (name, spec.find("job").get("name")))
        assert layer.findtext("chunk") == "1"
        for frame in _parse_frame_range(layer.findtext("range")):
            line = re.sub("#(IFRAME|ZFRAME|FRAME|FRAMESPEC|FRAME_\\w+|JOB|LAYER)#", str(frame), layer.findtext("cmd"))
            output = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
            commands.append(output.decode().split("\0")[:-1])
        dependency = dependencies[name].findtext("onlayer") if name in dependencies else None
        steps.append(Step(name, commands, dependency, layer.findtext("gpus") == "1"))
    return steps


def _parse_frame_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


READERS = {"openjd": read_openjd, "deadline": read_deadline, "tractor": read_tractor, "opencue": read_opencue}
