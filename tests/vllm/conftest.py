import pytest
import torch

import serving


@pytest.fixture(scope="session")
def expected():
    """transformers' greedy tokens for each prompt."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(serving.model_folder())
    model = transformers.AutoModelForCausalLM.from_pretrained(serving.model_folder())
    answers = []
    for prompt in serving.PROMPTS:
        ids = tokenizer.encode(prompt)
        for _ in range(serving.TOKENS):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        answers.append(ids[-serving.TOKENS :])
    return answers
