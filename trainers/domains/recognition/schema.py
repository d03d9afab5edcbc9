"""The settings of the recognition task, and of the networks for faces."""

from trainers.domains.images.schema import ImageModel, Images, OwnImageModel
from trainers.schema.base import option
from trainers.schema.components import Checkpointing, Task


@option(*(f"model/iresnet{depth}" for depth in (18, 34, 50, 100)), "model/mobilefacenet")
class FaceNetwork(OwnImageModel, Checkpointing):
    pass


@option("task/recognition")
class Recognition(Task):
    datasets, models = (Images,), (ImageModel,)
