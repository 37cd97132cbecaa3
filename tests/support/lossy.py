"""What each lossy precision promises, held against the true state."""

import torch

# For each precision: the largest error of a signed value, as a part of the tensor's largest, and the least part of
# itself that a second moment keeps.
BOUNDS = {"bf16": (1 / 128, 0.99), "int8": (1 / 200, 0.87), "int4": (1 / 13.5, 0.44)}
SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum")


def update(state, name):
    return (state[f"exp_avg/{name}"].float() / state[f"exp_avg_sq/{name}"].float().sqrt()).nan_to_num()


def assert_rounded(got, true, precision, masters=True):
    """Weights and steps are exact, and the moments are not, but are within their bounds."""
    error, least = BOUNDS.get(precision, (0, 1))
    assert {key for key in got if not key.startswith("live/")} == {key for key in true if not key.startswith("live/")}
    changed = False
    for key, found in got.items():
        slot, _, name = key.partition("/")
        expected = true[key] if masters or slot != "weight" else true.get(f"live/{name}", true[key])
        changed |= not torch.equal(found, expected.to(found.dtype))
        if slot in SQUARES:
            assert torch.equal(found > 0, expected > 0) and (found >= expected * least).all(), key
            near = expected >= expected.max() / 1e6
            assert (found[near] <= expected[near] / least).all(), key
        elif slot == "exp_avg" and f"exp_avg_sq/{name}" in true:
            ours, theirs = update(got, name), update(true, name)
            slack = error * theirs.abs().max()
            near = true[f"exp_avg_sq/{name}"] >= true[f"exp_avg_sq/{name}"].max() / 1e8
            assert (ours.abs() <= theirs.abs() + slack).all() and ((ours - theirs).abs() <= slack)[near].all(), key
        elif slot in ("exp_avg", "momentum_buffer"):
            assert (found - expected).abs().max() <= (
                error + torch.finfo(found.dtype).eps / 2
            ) * expected.abs().max(), key
        else:
            assert torch.equal(found, expected.to(found.dtype)), key
    assert changed == (precision != "exact")
