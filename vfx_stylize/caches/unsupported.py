"""The formats that artists have and we do not read, each with a way to convert it."""

import re
from dataclasses import dataclass
from pathlib import Path

from vfx_stylize.errors import CacheError

EXPORT_REMEDY = "Export it as .vdb, .bgeo.sc or USD points"
_PARTIO_REMEDY = "Convert it with Partio: partconvert IN{0} OUT.bgeo"
_HOUDINI_REMEDY = "Load it in Houdini with {0}, and save it as .bgeo.sc"
_ARRAY_REMEDY = "Load it as an array with {0}, and save it with vfx_stylize.write('OUT.vdb', {{'density': array}})"
_BLENDER_REMEDY = "Set the domain's Cache > Volume Format to OpenVDB, and bake it again"


@dataclass(frozen=True)
class UnsupportedFormat:
    name: str
    extensions: str
    """Separated by spaces."""
    magic: bytes | None
    """A regular expression for the first bytes, after any gzip decompression."""
    remedy: str


UNSUPPORTED_FORMATS = tuple(
    UnsupportedFormat(*row)
    for row in [
        ("NanoVDB", ".nvdb", rb"NanoVDB\d", "Convert it with OpenVDB's tool: nanovdb_convert IN.nvdb OUT.vdb"),
        (
            "VTK",
            ".vtk .vti .vtp .vtu .vtr .vts .pvd",
            rb"# vtk DataFile|\s*(<\?xml[^>]*>\s*)?<VTKFile",
            "Load it with pyvista.read, and save its grid or its points with vfx_stylize.write, "
            "or export .vdb or .bgeo from the solver",
        ),
        ("Krakatoa PRT", ".prt", rb"\xc0PRT", _PARTIO_REMEDY.format(".prt")),
        ("Field3D", ".f3d", None, _HOUDINI_REMEDY.format("a File SOP")),
        ("PLY", ".ply", rb"ply\s", _HOUDINI_REMEDY.format("a File SOP")),
        (
            "Houdini's classic ASCII geometry",
            ".hclassic",
            rb"PGEOMETRY",
            "Convert it with Houdini's tool: gconvert IN.geo OUT.bgeo.sc",
        ),
        (
            "Houdini geometry compressed with LZMA or bzip2",
            ".bgeo.lzma .bgeo.bz2 .geo.lzma .geo.bz2",
            None,
            "Convert it with Houdini's tool: gconvert IN OUT.bgeo.sc",
        ),
        ("a Houdini DOP checkpoint", ".sim .simdata", None, "Save its fields as .bgeo.sc from a DOP Import Fields SOP"),
        ("a Phoenix cache", ".aur", None, "Give the simulator's output path the extension .vdb, and simulate again"),
        ("a FumeFX cache", ".fxd .fdc", None, "Give FumeFX's output path the extension .vdb, and export it again"),
        ("a Bifrost cache", ".bif .bob", None, "Read it in a Bifrost graph, and save it with write_OpenVDB"),
        ("a TurbulenceFD cache", ".bcf", None, "Convert it with TurbulenceFD's tool bcf2vdb"),
        ("a tyFlow cache", ".tyc", None, "Export the particles as PRT, and run Partio's partconvert IN.prt OUT.bgeo"),
        (
            "a Maya nCache",
            ".mc .mcx",
            rb"(?s)FOR[48].{4,12}CACH",
            "Export a fluid as .vdb, or convert particles with Partio: partconvert IN.mc OUT.bgeo",
        ),
        ("a Maya particle cache", ".pdc .pdb .pda", rb"PDC ", _PARTIO_REMEDY.format(".pdc")),
        ("a RealFlow particle cache", "", rb"\xda\xba\xfa\x00", _PARTIO_REMEDY.format(".bin")),
        ("a RealFlow particle cache", ".rpc", None, "Export it from RealFlow as .bin, and run Partio's partconvert"),
        ("a RenderMan point cloud", ".ptc", None, _PARTIO_REMEDY.format(".ptc")),
        ("a Mantaflow cache", ".uni", rb"MNT\d|M4T\d|P[BD]0\d", _BLENDER_REMEDY),
        ("a Blender point cache", ".bphys", rb"BPHYSICS", "Export the smoke as OpenVDB, or the particles as USD"),
        ("a single NumPy array", ".npy", rb"\x93NUMPY", "Run numpy.savez('OUT.npz', density=numpy.load('IN.npy'))"),
        ("a Mitsuba volume", ".vol", rb"VOL\x03", _ARRAY_REMEDY.format("mitsuba.VolumeGrid")),
        ("NRRD", ".nrrd .nhdr", rb"NRRD\d", _ARRAY_REMEDY.format("nrrd.read")),
        ("NIfTI", ".nii .nii.gz", None, _ARRAY_REMEDY.format("nibabel.load")),
        ("raw voxel data", ".raw .raw.gz", None, _ARRAY_REMEDY.format("numpy.fromfile")),
        ("USD text with a byte order mark", "", rb"\xef\xbb\xbf#usda|\xff\xfe#\0u", "Save it as plain UTF-8"),
        ("a USDZ package", ".usdz", None, "Unzip it, and name the .usdc or .vdb files inside"),
        ("a mesh", ".obj .fbx .stl .gltf .glb", None, "Export it as a USD Mesh, as Alembic or as .bgeo.sc"),
        (
            "a scene file",
            ".hip .hipnc .hiplc .blend .ma .mb .max .c4d .ember .ass .rs .vrscene",
            rb"BLENDER",
            "Open it, and export the simulation as .vdb or .bgeo.sc",
        ),
        (
            "an image",
            ".png .jpg .jpeg .tif .tiff .tga .exr",
            rb"\x89PNG|\xff\xd8\xff|\x76\x2f\x31\x01",
            "Give a picture as --style; for a flipbook, export the simulation as .vdb",
        ),
    ]
)
_CONTAINED_EXTENSIONS = (".f3d", ".usdz")
"""These formats are stored in HDF5 or zip containers, so their first bytes do not identify them."""


def reject_contained_format(path: Path, prefix: bytes) -> None:
    """Raise `CacheError` if the extension names an unsupported format whose container a reader would accept."""
    if path.name.lower().endswith(_CONTAINED_EXTENSIONS):
        reject_unsupported_format(path, b"")
    if path.suffix.lower() == ".abc" and prefix.startswith(b"\x89HDF"):
        cause = "it is Alembic in the older HDF5 container, which is not supported"
        raise CacheError(path, cause, "Convert it with Alembic's tool: abcconvert -toOgawa IN.abc OUT.abc")


def reject_unsupported_format(path: Path, prefix: bytes) -> None:
    """Raise `CacheError` if the file's first bytes, `prefix`, or else its extension, identify its format."""
    if prefix.startswith(b"version https://git-lfs"):
        raise CacheError(path, "it is a Git LFS pointer, not the cache itself", "Run git lfs pull")
    by_content = [row for row in UNSUPPORTED_FORMATS if row.magic and re.match(row.magic, prefix)]
    by_name = [row for row in UNSUPPORTED_FORMATS if path.name.lower().endswith(tuple(row.extensions.split()))]
    if matches := by_content + by_name:
        raise CacheError(path, f"it is {matches[0].name}, which is not supported", matches[0].remedy)
