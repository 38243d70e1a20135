"""pytorch-metric-learning."""

from tests.real_bugs.bug import OPTIONAL, Bug, is_scaled

BUGS = {
    "metric-learning-gather": Bug(
        "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/363",
        "A loss over the gathered batch gives 1/N of the gradient",
        "pytorch-metric-learning",
        "0.9.99",
        "1.0.0",
        "metric_learning_embed.py",
        is_scaled("gradients", 1 / 2),
        ("factor",),
        companions=("scipy==1.16.2",),
        absent=OPTIONAL,
    ),
}
