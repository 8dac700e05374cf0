"""Maps the authors' parameter names of GAANet and IIANet to avsweep's. The shapes are equal."""

import re
from collections.abc import Mapping

from torch import Tensor

# Applied in order, each to the result of those before.
RENAMES = {
    r"^encoder\.weight": "filterbank.analysis",
    r"^decoder\.weight": "filterbank.synthesis",
    r"^ln\.": "audio_in.0.",
    r"^bottleneck\.": "audio_in.1.",
    r"^pre_v\.": "video_in.",
    r"^mask_net\.": "mask.",
    r"^sm\.InterA_B_A\.": "audio.reenter.",
    r"^sm\.InterA_B_V\.": "video.reenter.",
    r"^sm\.InterA_T\.": "fusion.",
    r"^sm\.(audio|video)_blocks\.0\.": r"\1.pyramid.",
    r"^sm\.(audio|video)_blocks\.1\.": r"\1.",
    r"\.proj_1x1\.act\.": ".activation.",
    r"\.proj_1x1\.": ".project.",
    r"\.spp_dw\.": ".steps.",
    r"\.loc_glo_fus\.": ".selects.",
    r"\.last_layer\.": ".merge.steps.",
    r"\.res_conv\.": ".merge.project.",
    r"\.video_res\.": ".to_cues.",
    r"\.local_embedding\.": ".value.",
    r"\.global_act\.": ".gate.",
    r"\.global_embedding\.": ".shift.",
    r"\.M_wav\.": ".to_audio.gate.",
    r"\.W_wav\.": ".to_audio.project.",
    r"\.M_video\.": ".to_video.gate.",
    r"\.W_video\.": ".to_video.project.",
    r"\.Q_a_M\.": ".to_audio_token.gate.",
    r"\.Q_a_W\.": ".to_audio_token.project.",
    r"\.amlp\.": ".audio_ffn.",
    r"\.vmlp\.": ".video_ffn.",
    r"\.attn\.": ".context.",
    r"\.fc1\.": ".0.",
    r"\.dwconv\.": ".1.",
    r"\.fc2\.": ".4.",
}


def convert_released_state_dict(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the authors' state dict with the keys that `GAANet.load_state_dict` expects."""
    return {_rename_key(name): tensor for name, tensor in weights.items()}


def _rename_key(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
