"""Claims about how the projections stream their weights, checked on counts."""


def weight_bytes_loaded(run):
    roles = (role for launch in run.launches for role in launch.roles.items())
    return sum(counts["global bytes loaded"] for name, counts in roles if "load_weights" in name)


def assert_weights_stream_across_launches(model):
    """Both kernels fit on an SM, and the second one's activations wait for the first but its weights do not."""
    first, second = model.samples
    assert second.residency.fits_beside(first.residency)
    waiting = " ".join(role for role, why in model.estimate().stalls[1].items() if "griddepcontrol" in str(why))
    assert "load_activations" in waiting and "load_weights" not in waiting
