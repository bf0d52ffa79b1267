"""`allowed_token_ids` and `bad_words` against transformers' logits processor, where token n is byte n."""

import torch
import transformers

from polyrank import SamplingParams

RESTRICTED = SamplingParams(
    temperature=0,
    max_tokens=12,
    allowed_token_ids=list(b"abc?_"),  # `?` and `_` are the highest bits of their words in a mask
    bad_words=["?", "aa", "bb", "cc", "__", "aba", "bab", "cac", "_c_", "abcab"],
)


def check_restricted(oracle, result, adapter):
    answer = result.choices[0].token_ids
    logprobs = oracle.logprobs(adapter, result.prompt_token_ids, answer)
    allowed = torch.full_like(logprobs, -torch.inf)
    allowed[:, RESTRICTED.allowed_token_ids] = logprobs[:, RESTRICTED.allowed_token_ids]
    ban = transformers.NoBadWordsLogitsProcessor([list(word.encode()) for word in RESTRICTED.bad_words])
    padding = [0] * 8  # it skips a word that is longer than its input
    expected = [ban(torch.tensor([padding + answer[:at]]), row[None]).argmax().item() for at, row in enumerate(allowed)]
    assert answer == expected
    assert answer != allowed.argmax(1).tolist()
