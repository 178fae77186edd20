"""What `model.backbone: auto` stands for."""

from raydebias.spec.sections import ModelSpec

AUTO = "auto"
# A pretrained ResNet shrinks its input 32 times, which leaves little of images this small.
LARGEST_FOR_MLP = 48


def chosen_model(model: ModelSpec, image_size: int) -> ModelSpec:
    if model.backbone != AUTO:
        return model
    if image_size <= LARGEST_FOR_MLP and not model.pretrained:
        return model.model_copy(update={"backbone": "mlp", "frozen": False})
    return model.model_copy(update={"backbone": "resnet18.a1_in1k", "pretrained": True, "frozen": True})


def describe_model(model: ModelSpec) -> str:
    start = "frozen and pretrained" if model.frozen else "pretrained" if model.pretrained else "from scratch"
    return f"{model.backbone}, {start}"
