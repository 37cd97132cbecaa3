"""A reward function for `trl grpo`."""


def by_word_numbers(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]
