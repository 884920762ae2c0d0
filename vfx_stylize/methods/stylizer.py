"""A trained model: a U-net for the volume, motifs that ride its surface and remember the last keyframe, or both."""

import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from vfx_stylize.decals.motifs import MotifAtlas
from vfx_stylize.errors import StyleError
from vfx_stylize.methods.decal_layout import DecalLayout
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.frame import DeviceFrame
from vfx_stylize.methods.method import RELIEF_CARVING_EXPONENT
from vfx_stylize.methods.motif_network import MotifNetwork
from vfx_stylize.methods.shape_network import ShapeNetwork
from vfx_stylize.sources.model_file import MODEL_REMEDY, ModelFile
from vfx_stylize.training_settings import TrainingSettings


class Stylizer(nn.Module):
    def __init__(self, training: TrainingSettings, device: torch.device, atlas: MotifAtlas | None = None) -> None:
        """The weights are 0. `atlas` has `training.motifs` tiles, and is flat by default."""
        super().__init__()
        self.max_log_gain, count = math.log(training.max_gain), training.motifs
        self.shape = ShapeNetwork(training.width, training.max_gain).to(device) if training.width else None
        self.motifs = MotifNetwork(atlas or MotifAtlas.create_tiles(count), device, True) if count else None

    @classmethod
    def from_file(cls, model: ModelFile, device: torch.device) -> Self:
        stylizer, arrays = cls(model.training_settings, device), model.read_arrays()
        for name, tensor in stylizer.state_dict().items():
            if name not in arrays or arrays[name].shape != tensor.shape or not np.isfinite(arrays[name]).all():
                expected = f"finite values of shape {tuple(tensor.shape)}"
                raise StyleError(
                    model.path, f"its weights {name!r} are missing or damaged; expected {expected}", MODEL_REMEDY
                )
            tensor.copy_(torch.from_numpy(arrays[name]))
        return stylizer

    def add_motifs(self, frame: DeviceFrame, layout: DecalLayout, previous: Edit, base: Tensor | None) -> Edit:
        """Return the frame's edit, from the advected `previous` one and the U-net's (M, 4) values `base`, if any."""
        if not (self.motifs and (cover := layout.cover_smoke(frame, previous.decal_sources))):
            return previous if base is None else replace(previous, values=torch.cat([base, previous.values[:, 4:]], 1))
        values = self.motifs.predict_values(cover, frame.density, previous, base=base)
        log_gain = values[:, 3:4].clamp(-RELIEF_CARVING_EXPONENT * self.max_log_gain, self.max_log_gain)
        values = torch.cat([values[:, :3], log_gain, values[:, 4:]], 1)
        return replace(previous, values=values, decals=cover.inherited_decals, decal_sources=())
