"""timm."""

from tests.real_bugs.bug import OPTIONAL, Bug

BUGS = {
    "timm-frozen-norms": Bug(
        "https://github.com/huggingface/pytorch-image-models/issues/2422",
        "Making batch norms synchronous puts frozen ones back into training mode",
        "timm",
        "1.0.14",
        "1.0.15",
        "timm_finetune.py",
        lambda faulty, fixed: any(faulty["running mean"][0]) and not any(fixed["running mean"][0]),
        ("settings",),
        companions=("torchvision==0.28.0",),
        absent=OPTIONAL,
    ),
}
