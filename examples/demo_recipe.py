"""The recipe of this repository's demo model: train.py with Muon, a tuned start and some stories put as chats.

python examples/demo_recipe.py stories.txt run
tinyllm-export run/checkpoint.pt demo --dtype float16
"""

import random
import re
from collections import Counter
from typing import Any

import deeptool
import torch
from train import END, Learner, argument_parser, read_documents, train, train_tokenizer


def as_chat(story: str) -> str:
    """The story as the answer to a request for its most-named character."""
    names = Counter(re.findall(r"(?<=[a-z] )[A-Z][a-z]+", story))
    topic = f" about {names.most_common(1)[0][0]}" if names else ""
    return f"<|user|>Tell me a story{topic}.<|eot|><|assistant|>{story}<|eot|>"


class Muon(torch.optim.AdamW):
    """AdamW, except that groups marked `muon` step along their orthogonalised momentum.

    torch.optim.Muon computes in bfloat16, which most CPUs emulate slowly, and takes matrices only.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.05), 0.95)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(orthogonalise(update), alpha=group["lr"] * 0.2 * max(weight.shape) ** 0.5)
                weight.grad = None  # AdamW passes over it
        super().step()


def orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    """Bring the singular values near 1 with five Newton-Schulz steps."""
    if matrix.size(0) > matrix.size(1):
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


class TunedLearner(Learner):
    trainer: deeptool.Trainer

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        for layer in self.blocks.layers:  # dropout on the residual stream alone: the rest is slow on a CPU
            layer.self_attn.dropout = layer.dropout.p = 0.0
        block_size, d_model = self.pos.weight.shape
        with torch.no_grad():  # a short run learns sooner from larger embeddings, and positions that start as waves
            angles = torch.arange(block_size).outer(1000 ** -torch.linspace(0, 1, d_model))
            self.pos.weight.copy_(0.1 * (angles + torch.arange(d_model) * torch.pi / 2).sin())
            self.tok.weight.mul_(4)
            self.get_parameter("blocks.norm.weight").fill_(0.5)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.blocks.parameters() if p.dim() == 2], "muon": True},
            {"params": [self.tok.weight, self.pos.weight], "lr": 3 * self.hparams["lr"], "weight_decay": 0.02},
            {"params": [p for p in self.parameters() if p.dim() == 1], "weight_decay": 0.0},
        ]
        optimizer = Muon(groups, lr=self.hparams["lr"], betas=(0.9, 0.98), weight_decay=0.1)
        steps = self.trainer.max_steps

        def warm_hold_decay(step: int) -> float:
            return min((step + 1) / (0.02 * steps), 1.0, (steps - step) / (0.7 * steps))

        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_hold_decay)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--chat-share", type=float, default=0.15, help="default: %(default)s")
    parser.set_defaults(lr=3e-3, dropout=0.02)
    args = parser.parse_args()
    stories = read_documents(args.text)
    tokenizer = train_tokenizer(stories, args.vocab_size, chats=args.chat_share > 0)
    random.Random(args.seed).shuffle(stories)
    plain = len(stories) - int(len(stories) * args.chat_share)  # these come first, so that each ends with END
    texts = [END + story if n < plain else as_chat(story) for n, story in enumerate(stories)]
    train(TunedLearner, tokenizer, texts, args)


if __name__ == "__main__":
    main()
