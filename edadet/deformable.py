"""MMDetection's Deformable DETR with the sizes of its maps kept on the host.

The original keeps them in a tensor on the GPU, and waits for the GPU each time that it reads one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openvocab import compat  # noqa: F401

# isort: split
from mmcv.ops import multi_scale_deform_attn as mmcv_attention
from mmdet.models.detectors import DeformableDETR


class LevelSizes(NamedTuple):
    """The height and width of each of L maps.

    on_host: as numbers.
    on_device: as an (L, 2) tensor.
    """

    on_host: list[tuple[int, int]]
    on_device: Tensor


class DeformableAttention(mmcv_attention.MultiScaleDeformableAttention):
    """mmcv's deformable attention, which reads the maps' sizes from a `LevelSizes`."""

    def forward(
        self, query: Tensor, value: Tensor, query_pos: Tensor, reference_points: Tensor, sizes: LevelSizes, **_: object
    ) -> Tensor:
        """Add to each query a weighted sum of the values at some points around its reference.

        query, query_pos: (B, Q, C).
        value: (B, S, C) the cells of all L maps.
        reference_points: (B, Q, L, 2) points or (B, Q, L, 4) centres and sizes, as fractions of the image.
        """
        placed, (batch, count) = query + query_pos, query.shape[:2]
        value = self.value_proj(value).view(batch, value.shape[1], self.num_heads, -1)
        points = (batch, count, self.num_heads, self.num_levels, self.num_points)
        offsets = self.sampling_offsets(placed).view(*points, 2)
        weights = self.attention_weights(placed).view(*points[:3], -1).softmax(-1).view(points)
        references = reference_points[:, :, None, :, None]
        if references.shape[-1] == 2:
            locations = references + offsets / sizes.on_device.flip(1)[:, None]
        else:
            locations = references[..., :2] + offsets / self.num_points * references[..., 2:] * 0.5
        return query + self.dropout(self.output_proj(self._sample(value, sizes, locations, weights)))

    def _sample(self, value: Tensor, sizes: LevelSizes, locations: Tensor, weights: Tensor) -> Tensor:
        if not (value.is_cuda and mmcv_attention.IS_CUDA_AVAILABLE):  # only a compiled mmcv has the kernel
            return mmcv_attention.multi_scale_deformable_attn_pytorch(value, sizes.on_host, locations, weights)
        cells = sizes.on_device.prod(1)
        return mmcv_attention.MultiScaleDeformableAttnFunction.apply(
            value, sizes.on_device, cells.cumsum(0) - cells, locations, weights, self.im2col_step
        )


class UnmaskedDeformableDETR(DeformableDETR):
    """Two-stage Deformable DETR with box refinement, which masks no padding. It takes the original's arguments."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, with_box_refine=True, as_two_stage=True)
        for module in self.modules():
            if isinstance(module, mmcv_attention.MultiScaleDeformableAttention):
                module.__class__ = DeformableAttention  # MMDetection's layers take no config for the class

    def forward_transformer(self, maps: Sequence[Tensor], batch_data_samples: object = None) -> dict[str, Any]:
        """Encode and decode the (B, C, h, w) map of each level. Gives the inputs of the head, as the original does."""
        shapes = [(each.shape[2], each.shape[3]) for each in maps]
        # Filled in on the device, since a CUDA graph can hold no copy from the host.
        sides = [maps[0].new_ones(1, dtype=torch.long) * side for shape in shapes for side in shape]
        cells = torch.cat([each.flatten(2).transpose(1, 2) for each in maps], 1)
        positions = [
            self.positional_encoding(None, input=each).flatten(2).transpose(1, 2) + level
            for each, level in zip(maps, self.level_embed, strict=True)
        ]
        levels = {
            "sizes": LevelSizes(shapes, torch.cat(sides).view(-1, 2)),
            "spatial_shapes": shapes,
            "valid_ratios": cells.new_ones(cells.shape[0], len(maps), 2),
            "level_start_index": None,
            "key_padding_mask": None,
        }
        memory = self.encoder(query=cells, query_pos=torch.cat(positions, 1), **levels)
        # Without a mask, `pre_decoder` would upload each level's size.
        queries, head_inputs = self.pre_decoder(memory, torch.zeros_like(memory[..., 0], dtype=torch.bool), shapes)
        states, references = self.decoder(
            value=queries.pop("memory"), reg_branches=self.bbox_head.reg_branches, **queries, **levels
        )
        return head_inputs | {"hidden_states": states, "references": [queries["reference_points"], *references]}
