"""The rule by which a mixture of experts chooses each token's experts, and weighs them.

Shazeer et al., "Outrageously Large Neural Networks": https://arxiv.org/abs/1701.06538
DeepSeek-AI, "DeepSeek-V3 Technical Report": https://arxiv.org/abs/2412.19437
"""

from dataclasses import dataclass

SCORINGS = ("softmax", "sigmoid", "sparse_mixer")


@dataclass(frozen=True)
class Routing:
    """A routing rule. The default is Mixtral's: a softmax over the chosen experts.

    scoring: How logits become weights. "sparse_mixer" gives each chosen expert its softmax share among itself and the
        lower logits that are within a relative `2 * jitter` of its own.
    renormalise: The chosen weights are divided by their sum.
    choice_bias: Each expert has a number that is added to its score for choosing, and not for weighing.
    groups, top_groups, group_best: The experts form equal groups, each of which scores the sum of its `group_best` best
        members. A token chooses only within its best `top_groups`.
    scale: The weights are multiplied by this at the end.
    weigh_inputs: A weight multiplies its expert's input, and not its output.

        deepseek = Routing("sigmoid", choice_bias=True, groups=8, top_groups=4, group_best=2, scale=2.5)
    """

    scoring: str = "softmax"
    renormalise: bool = True
    choice_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_best: int = 1
    scale: float = 1.0
    jitter: float = 0.0
    weigh_inputs: bool = False

    def check(self, experts: int, top_k: int) -> None:
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring is {self.scoring!r}; choose from {', '.join(SCORINGS)}")
        if not 1 <= self.top_groups <= self.groups or experts % self.groups:
            raise ValueError(f"{experts} experts do not make {self.groups} equal groups that keep {self.top_groups}")
        size = experts // self.groups
        if not 1 <= top_k <= self.top_groups * size:
            raise ValueError(f"top_k is {top_k}; a token has {self.top_groups * size} experts to choose from")
        if self.top_groups < self.groups and not 1 <= self.group_best <= size:
            raise ValueError(f"group_best is {self.group_best}; a group has {size} experts")
        if self.scoring == "sparse_mixer" and (self.choice_bias or self.groups > 1):
            raise ValueError("the scoring sparse_mixer takes no choice bias and no groups")
