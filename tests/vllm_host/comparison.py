"""Generates with vLLM, and checks what it returns against transformers."""

import torch
from vllm import SamplingParams

LOGPROBS = 5


def generate(llm, prompts, new_tokens):
    options = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=LOGPROBS, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [new_tokens] * len(prompts)
    return results


@torch.no_grad()
def errors(model, results):
    """For each new token, how far vLLM's likeliest log-probabilities are from those of transformers."""
    found = []
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        logits = model(torch.tensor([[*prompt, *output.token_ids[:-1]]]), use_cache=False).logits[0]
        for wanted, top in zip(logits[len(prompt) - 1 :].log_softmax(-1), output.logprobs, strict=True):
            found.append(max(abs(wanted[token].item() - entry.logprob) for token, entry in top.items()))
    return torch.tensor(found)
