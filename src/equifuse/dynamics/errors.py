"""Why a model cannot be run."""


class UnsupportedModelError(ValueError):
    """A model has a part that cannot run in one compiled step."""

    def __str__(self) -> str:
        return (
            f"equifuse cannot run this model whole: {self.args[0]}. A model of another library can keep its own "
            "calculator, where equifuse.accelerate fuses the parts that it knows and leaves the others as they are."
        )


class HeadError(ValueError):
    """The head that was asked for is not one of the model's."""
