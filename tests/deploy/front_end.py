"""Generates the same text again and again. For each line of input it prints one token's logits.

Usage: front_end.py FOLDER TOKEN_FILE PROMPT TOKENS TARGET...
"""

import json
import sys

import torch

import glm_offload


def report(_token_ids, logits):
    print(json.dumps(logits[0].tolist()), flush=True)
    if not sys.stdin.readline():
        sys.exit()
    return logits


def main():
    folder, token_file, prompt, tokens, *targets = sys.argv[1:]
    torch.set_num_threads(1)
    client = glm_offload.Client(targets, token_file=token_file)
    model = glm_offload.from_pretrained(folder, client, dtype="float32")
    sys.stdin.readline()
    while True:
        model.generate(
            torch.tensor([json.loads(prompt)]),
            max_new_tokens=int(tokens),
            do_sample=False,
            eos_token_id=None,
            logits_processor=[report],
        )


if __name__ == "__main__":
    main()
