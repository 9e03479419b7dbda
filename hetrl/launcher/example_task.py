"""The built-in task, which a tiny model learns in a minute: given a digit, write it again and again."""

ROWS = [{"prompt": digit * times} for digit in "1234" for times in (1, 2, 3)]


def reward(prompt: str, response: str) -> float:
    """Any digit earns a little, so that there is something to learn from at once."""
    marks = [1.0 if character == prompt[0] else 0.2 * character.isdigit() for character in response]
    return sum(marks) / max(len(marks), 4)
