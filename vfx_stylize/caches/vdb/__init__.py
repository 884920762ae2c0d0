"""OpenVDB files and streams, formats 222 to 225, read and written without OpenVDB."""

from vfx_stylize.caches.vdb.cache import VdbCache
from vfx_stylize.caches.vdb.writer import encode_vdb, write_vdb

__all__ = ["VdbCache", "encode_vdb", "write_vdb"]
