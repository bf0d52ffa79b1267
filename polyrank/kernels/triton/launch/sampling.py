"""Launches the sampler's kernels."""

import torch
from torch import Tensor

from polyrank.kernels.interface import ceil_div, power_of_two
from polyrank.kernels.sampling import Penalties, SamplingInputs
from polyrank.kernels.triton import sampling
from polyrank.kernels.triton.launch.base import ROW_BLOCK, Launcher

_WARP_LOGITS = 256


class SamplingLauncher(Launcher):
    sampling_bytes_per_logit = 4  # the shortlists
    most_sampled_logits = 4096  # that a row's program reads at once; more would spill registers

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        width = logits.shape[1]
        self.launch(
            sampling.penalise,
            (len(penalties.rows), ceil_div(width, ROW_BLOCK)),
            logits,
            penalties.rows,
            penalties.batch_slots,
            penalties.amounts,
            penalties.seen,
            penalties.drafts,
            penalties.drafts.shape[1],
            WIDTH=width,
            BLOCK=ROW_BLOCK,
        )

    def sample(self, tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
        rows, width = logits.shape
        if inputs.masks:
            masked_rows, masks = inputs.masks
            grid = len(masked_rows), ceil_div(width, ROW_BLOCK)
            self.launch(
                sampling.apply_masks, grid, logits, masked_rows, masks, masks.shape[1], WIDTH=width, BLOCK=ROW_BLOCK
            )
        shortlists = torch.empty_like(logits) if inputs.most_top_k or inputs.top_p else logits  # then never touched
        block = min(self.most_sampled_logits, power_of_two(max(width, _WARP_LOGITS)))
        self.launch(
            sampling.sample,
            (rows,),
            tokens,
            logits,
            shortlists,
            inputs.settings,
            WIDTH=width,
            BLOCK=block,
            BLOCKS=power_of_two(ceil_div(width, block)),
            num_warps=ceil_div(block, _WARP_LOGITS),
        )
