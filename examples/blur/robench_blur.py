from robench import Entry, hookimpl


def blur(model, *, sigma: float = 1.0):
    from torchvision.transforms import GaussianBlur

    return model.with_input(GaussianBlur(5, sigma))


@hookimpl
def robench_defenses():
    return [Entry("blur", blur, summary="Blur before the encoder")]
