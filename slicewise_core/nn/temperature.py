"""Temperature scaling, which makes probabilities mean what they say."""

from torch import Tensor

from slicewise_core.errors import SlicewiseError

# Bounds on the typical lead of the best score over the next, once scaled. At the lower one
# the probabilities are all but flat, yet float32 still ranks the classes.
_LEAD_BOUNDS = (1e-2, 1e4)
# A smaller lead is a tie, as an SVM gives far from its data. Scaling it up would overflow the rest.
_LEAST_LEAD = 1e-12
_BISECTIONS = 32


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """Find the T > 0 that gives `softmax(scores / T)` the least log loss on held-out data.

    Without a mistake the loss would fall for ever as T shrinks, so mean confidence is capped at
    (N + 1) / (N + 2), which is all that N right answers support.

    Args:
        scores: (N, K) logits, log probabilities (-inf is allowed) or margins, on any scale.
        labels: (N,) class numbers.
    """
    scores, labels = scores.detach().cpu().double(), labels.cpu().long()
    if scores.isnan().any() or scores.isposinf().any():
        raise SlicewiseError(
            "The model's scores are not numbers. If training diverged, lower the learning rate."
        )
    gaps = scores - scores.amax(dim=1, keepdim=True)
    true_gaps = gaps.gather(1, labels[:, None])[:, 0]
    leads = -gaps.topk(2, dim=1).values[:, 1]
    # No temperature changes the loss of a row that gives its label a probability of 0 or 1.
    movable = true_gaps.isfinite() & leads.isfinite()
    gaps, true_gaps = gaps[movable], true_gaps[movable]
    leads = leads[movable & (leads > _LEAST_LEAD)]
    if len(leads) == 0:
        return 1.0

    finite_gaps = gaps.nan_to_num(neginf=0.0)
    confidence_cap = (len(labels) + 1) / (len(labels) + 2)
    cold, hot = (leads.median().item() / bound for bound in reversed(_LEAD_BOUNDS))
    for _ in range(_BISECTIONS):
        temperature = cold * (hot / cold) ** 0.5
        probabilities = (gaps / temperature).softmax(dim=1)
        # The loss is convex in 1 / T, and this is its slope.
        slope = ((probabilities * finite_gaps).sum(dim=1) - true_gaps).mean()
        if slope > 0 or probabilities.amax(dim=1).mean() > confidence_cap:
            cold = temperature
        else:
            hot = temperature
    return hot
