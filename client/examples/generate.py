"""Generates text with a small trained model, locally and with every MLP on a server."""

import argparse
from typing import Any

import transformers
from local_server import LocalServer

import glm_offload


def answer(model: Any, tokenizer: Any, prompt: str, max_tokens: int) -> str:
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0]
    return str(tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Name the planets of the solar system, in order.")
    parser.add_argument("--max-tokens", type=int, default=40)
    flags = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    # In bfloat16 the model's own rounding would decide between words that are nearly as likely.
    local = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32")
    with LocalServer(flags.model) as server:
        offloaded = glm_offload.from_pretrained(flags.model, server.address, dtype="float32")
        texts = []
        for name, model in [("Local", local), ("Offloaded", offloaded)]:
            texts.append(answer(model, tokenizer, flags.prompt, flags.max_tokens))
            print(f"{name}, with {model.num_parameters():,} parameters here:\n{texts[-1]}\n")
    print("The texts are the same." if texts[0] == texts[1] else "The texts differ.")


if __name__ == "__main__":
    main()
