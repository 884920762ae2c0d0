"""The parameters that are not settings. Those with a File Cache equivalent use its names."""

from dataclasses import replace

from controls import BRIDGE, Control, Expression, Folder, Parm, add_switch, make_button
from vfx_stylize.jobs.job_file import SCHEDULERS

JOB_SUFFIXES = {"openjd": ".json", "deadline": ".txt", "tractor": ".alf", "opencue": ".xml"}
_SCHEDULER_LABELS = {"openjd": "Open Job Description", "deadline": "Deadline 10", "opencue": "OpenCue"}
_DIRMAP_HELP = {"from": "A directory here.", "to": "That directory on the farm.", "zone": "Such as NFS or UNC."}
_JOIN = ("joinnext",)


def build_header(kind: str) -> list[Control]:
    status = Parm(
        "status",
        "Status",
        "label",
        f"`pythonexprs(\"__import__('{BRIDGE}').status(hou.pwd())\")`",
        "Whether what is on disk was made from these parameters and this input.",
    )
    frame = Parm("frame", "Frame", "float", Expression("$FF"), layout=("invisible",))
    if kind == "train":
        return [status, frame]
    label = "Preview This Frame" if kind == "apply" else "Preview in Draft"
    preview_help = "Solves the current frame independently. Such frames are not temporally coherent."
    return [
        Parm("loadfromdisk", "Load from Disk", "toggle", 0, "Outputs the saved frames, with no solve.", layout=_JOIN),
        Parm("preview", label, "toggle", 1, preview_help, layout=_JOIN, disabled="{ loadfromdisk == 1 }"),
        make_button("reload", "Reload Geometry", "Reloads the file, or recomputes the preview."),
        status,
        frame,
    ]


def build_cache_tab(kind: str) -> list[Control]:
    is_training = kind == "train"
    suffix = {"train": "safetensors", "volume": "$F4.vdb", "apply": "$F4.vdb"}.get(kind, "$F4.bgeo.sc")
    base_directory = "$HIP/models" if is_training else "$HIP/geo"
    methods = {"constructed": "Constructed", "explicit": "Explicit"}
    types = {".vdb": "vdb", ".bgeo.sc": "bgeo.sc"}
    type_help = "A vdb holds the volumes, and the node adds the rest from its input. A bgeo.sc holds everything."
    constructed = [
        Parm("basename", "Base Name", "string", "$HIPNAME.$OS", "Names the directory and the files."),
        *[Parm("filetype", "File Type", "ordinal", suffix.removeprefix("$F4"), type_help, choices=types)]
        * (kind in ("volume", "surface")),
        Parm("basedir", "Base Folder", "directory", base_directory, "The parent directory."),
        Parm("enableversion", "Enable Version", "toggle", 1, "Adds the version.", layout=("nolabel", "joinnext")),
        Parm("version", "Version", "integer", 1, "Names a directory.", "1! 25", disabled="{ enableversion == 0 }"),
    ]
    explicit = Parm(
        "file",
        "Model File" if is_training else "Geometry File",
        "file" if is_training else "geometry",
        f"{base_directory}/$HIPNAME.$OS.{suffix}",
        "The output path. The input is exported to a directory beside it.",
        hidden="{ filemethod != explicit }",
        tags={"filechooser_mode": "write"},
    )
    ranges = {"off": "Single Frame", "normal": "Frame Range"}
    missing = {"error": "Report Error", "empty": "No Geometry"}
    verb = "Train" if is_training else "Save to Disk"
    return [
        Parm("filemethod", "File Path", "ordinal", "constructed", "How the files are named.", choices=methods),
        *(replace(parm, hidden="{ filemethod != constructed }") for parm in constructed),
        explicit,
        Parm("overwrite", "Overwrite Other Files", "toggle", 0, "Replaces files that vfx-stylize did not output."),
        Parm("trange", "Evaluate As", "ordinal", "normal", "A single frame is solved alone.", choices=ranges),
        Parm(
            "f",
            "Start/End/Inc",
            "float",
            (Expression("$FSTART"), Expression("$FEND"), 1),
            "The frames to train on." if is_training else "The shot's frames, as integers.",
            disabled="{ trange == off }",
        ),
        make_button("execute", verb, "Exports the input and runs. Esc cancels; press again to resume.", *_JOIN),
        make_button("cookoutputnode", f"{verb} in Background", "Blocks only during the export.", *_JOIN),
        make_button("cancel", "Cancel", "Cancels the background job.", *_JOIN),
        make_button("check", "Check Cache", "Compares every input frame and output file with the last save."),
        *[Parm("missingframe", "Missing Frame", "ordinal", "error", "For Load from Disk.", choices=missing)]
        * (not is_training),
        _build_farm_folder(is_training),
    ]


def _build_farm_folder(is_training: bool) -> Folder:
    schedulers = {name: _SCHEDULER_LABELS.get(name, name.title()) for name in SCHEDULERS}
    chunk = Parm("chunk", "Frames per Task", "integer", 0, "An approximate maximum; 0 is automatic.", "0! 50")
    priority = Parm("priority", "Priority", "integer", 50, "In the scheduler's own scale.", "0 100")
    rule_parms = [
        Parm(f"dirmaps_{part}#", part.title(), "string", "", help_text, disabled="{ scheduler != tractor }")
        for part, help_text in _DIRMAP_HELP.items()
    ]
    controls: list[Control] = [
        Parm("scheduler", "Scheduler", "string", "openjd", "The kind of job file.", choices=schedulers),
        *[chunk] * (not is_training),
        Parm("pool", "Pool", "string", "", "The machines that may take the job."),
        Parm("tags", "Tags", "string", "", "Tags, or Deadline's limits, separated by spaces."),
        Parm("gpu_group", "GPU Group", "string", "gpu", "Deadline's group or Tractor's service when Device is CUDA."),
        *add_switch(priority, "When off, the scheduler's default is used."),
        Parm("memory", "Memory (GiB)", "float", 0, "What each task requests; 0 estimates it from the shot.", "0! 64"),
        Folder("dirmaps", "Tractor Path Mapping", rule_parms, "multiparm", "Rules for a farm of mixed systems."),
        Parm("executable", "Executable", "file", "", "The path of vfx-stylize on the farm. By default the local one."),
        Parm("submit", "Submit", "toggle", 0, "Submits the job file with the scheduler's client."),
        make_button("farm", "Send to Farm", "Exports the input and writes a job. For GPUs, set Device.", *_JOIN),
        make_button("tops", "Build TOP Network", "Exports the input, and makes a TOP network of the job's tasks."),
    ]
    return Folder("farm_folder", "Farm", controls)
