"""Generates text with a pipeline whose stages each keep a KV cache and offload their MLPs.

Start it with `torchrun --standalone --nproc-per-node 2`. docs/tutorial.md starts its servers.
"""

import argparse
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

import glm_offload

FIRST, LAST = 0, 1


def load_stage(name: str, targets: list[str], rank: int) -> Any:
    """Half of the model's layers, without the MLPs that the servers hold."""
    model = glm_offload.from_pretrained(name, targets, dtype="float32")
    decoder = model.get_decoder()
    half = len(decoder.layers) // 2
    decoder.layers = decoder.layers[:half] if rank == FIRST else decoder.layers[half:]
    # The stage's KV cache counts layers from 0. An offloaded MLP keeps its number on the server.
    for index, layer in enumerate(decoder.layers):
        layer.self_attn.layer_idx = index
    if rank == FIRST:
        decoder.norm, model.lm_head = nn.Identity(), None
    else:
        decoder.embed_tokens = None
    return model


def next_token(model: Any, kv_cache: dict[str, Any], new_tokens: Tensor) -> Tensor:
    """Passes the tokens that are not yet in the cache through both stages."""
    if dist.get_rank() == FIRST:
        hidden = model.get_decoder()(new_tokens, **kv_cache).last_hidden_state
        dist.send(hidden, LAST)
        token = torch.empty(1, 1, dtype=torch.long)
    else:
        hidden = torch.empty(*new_tokens.shape, model.config.hidden_size)
        dist.recv(hidden, FIRST)
        token = model(inputs_embeds=hidden, **kv_cache).logits[:, -1:].argmax(-1)
    dist.broadcast(token, LAST)
    return token


@torch.no_grad()
def generate(model: Any, prompt: Tensor, max_tokens: int, end_of_text: int) -> list[int]:
    # Recent versions of transformers have renamed this argument.
    renamed = "cache" in inspect.signature(model.forward).parameters
    kv_cache = {"cache" if renamed else "past_key_values": transformers.DynamicCache()}
    answer: list[int] = []
    new_tokens = prompt
    while len(answer) < max_tokens and end_of_text not in answer[-1:]:
        new_tokens = next_token(model, kv_cache, new_tokens)
        answer.append(int(new_tokens))
    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="TARGET", help="a server, or one per shard")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--max-tokens", type=int, default=40)
    flags = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != "2":
        parser.error("start this with: torchrun --standalone --nproc-per-node 2")

    transformers.logging.disable_progress_bar()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = load_stage(flags.model, flags.targets, rank)
    mlps = [layer.mlp for layer in model.get_decoder().layers]
    remote = [mlp.layer_idx for mlp in mlps if isinstance(mlp, glm_offload.RemoteMLP)]
    # With its newline in the text, the line is one write and cannot mix with the other stage's.
    print(f"Stage {rank} offloads the MLPs of layers {remote}.\n", end="", flush=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    chat = [{"role": "user", "content": flags.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = generate(model, inputs["input_ids"], flags.max_tokens, tokenizer.eos_token_id)
    if rank == LAST:
        print(f"{inputs['input_ids'].numel()} tokens of prompt, {len(answer)} tokens of answer:")
        print(tokenizer.decode(answer, skip_special_tokens=True))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
