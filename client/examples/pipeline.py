"""A two-stage torch.distributed.pipelining run whose first stage offloads its dense layers.

It saves a small random GLM, serves it from two replicas, and kills one of them during a step. The
last stage compares every step's logits with those of the whole model run locally.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from local_server import LocalServer
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import glm_offload

STEPS = 8
MICRO_BATCHES = 4
BATCH_SHAPE = (8, 32)
VOCABULARY = 512
FIRST_STAGE_LAYERS = 4


class FirstStage(nn.Module):
    """The embedding and the first layers, whose dense MLPs are never loaded here."""

    def __init__(self, checkpoint: str, target: str) -> None:
        super().__init__()
        self.decoder = glm_offload.from_pretrained(checkpoint, target).get_decoder()
        self.decoder.layers = self.decoder.layers[:FIRST_STAGE_LAYERS]
        self.decoder.norm = nn.Identity()

    def forward(self, token_ids: Tensor) -> Any:
        return self.decoder(token_ids, use_cache=False).last_hidden_state


class LastStage(nn.Module):
    def __init__(self, checkpoint: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
        decoder = self.model.get_decoder()
        decoder.layers = decoder.layers[FIRST_STAGE_LAYERS:]
        decoder.embed_tokens = None

    def forward(self, hidden_states: Tensor) -> Any:
        return self.model(inputs_embeds=hidden_states, use_cache=False).logits


def schedule_for(stage: nn.Module) -> ScheduleGPipe:
    placed = PipelineStage(stage, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    return ScheduleGPipe(placed, MICRO_BATCHES)


def batch(step: int) -> Tensor:
    return torch.randint(VOCABULARY, BATCH_SHAPE, generator=torch.Generator().manual_seed(step))


def worst_distance(logits: Tensor, expected: Tensor) -> float:
    """The relative L2 distance of the token where it is largest."""
    return float(((logits.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)).max())


def run_first_rank(checkpoint: str) -> None:
    with LocalServer(checkpoint) as doomed, LocalServer(checkpoint) as survivor:
        stage = FirstStage(checkpoint, f"ipv4:{doomed.address},{survivor.address}")
        schedule = schedule_for(stage)

        def kill_replica(*_: object) -> None:
            tokens = doomed.tokens_computed(), survivor.tokens_computed()
            doomed.kill()
            print(f"Killed a replica. It had computed {tokens[0]} tokens, the other {tokens[1]}.")
            kill.remove()

        for step in range(STEPS):
            if step == STEPS // 2:  # Between two offloaded layers of a micro-batch.
                kill = stage.decoder.layers[0].register_forward_hook(kill_replica)
            schedule.step(batch(step))


def run_last_rank(checkpoint: str) -> None:
    schedule = schedule_for(LastStage(checkpoint))
    local, exact = (
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    )
    for step in range(STEPS):
        logits = schedule.step()
        expected = local(batch(step)).logits
        distance = worst_distance(logits, expected)
        noise = worst_distance(expected, exact(batch(step)).logits)
        print(f"Step {step}: {distance:.2%} from the local logits; bf16 alone costs {noise:.2%}.")
        if not distance <= 2 * noise:
            raise RuntimeError("the logits differ by more than rounding explains")


RANKS: list[Callable[[str], None]] = [run_first_rank, run_last_rank]


def run_rank(rank: int, folder: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=len(RANKS))
    with torch.no_grad():
        RANKS[rank](f"{folder}/model")
    dist.barrier()
    dist.destroy_process_group()


def save_small_glm(folder: str) -> None:
    config = transformers.Glm4MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=320,
        num_hidden_layers=6,
        first_k_dense_replace=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        moe_intermediate_size=32,
        # Every token takes every expert. An untrained router's choice would hang on rounding.
        n_routed_experts=4,
        num_experts_per_tok=4,
        initializer_range=0.05,
    )
    torch.manual_seed(0)
    transformers.Glm4MoeForCausalLM(config).bfloat16().save_pretrained(folder)


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        save_small_glm(f"{folder}/model")
        torch.multiprocessing.spawn(run_rank, (folder,), nprocs=len(RANKS))
    print(f"All {STEPS} steps match.")


if __name__ == "__main__":
    main()
