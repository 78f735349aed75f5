"""`method="none"`: the detections stay as they are, and only get a probability and the booster's decision."""

from ctxcalib.errors import InputError
from ctxcalib.modeling.rescorers.base import Batch, FitContext, Rescored, Rescorer
from ctxcalib.settings import ApplySettings, FitSettings


class IdentityRescorer(Rescorer):
    supports_padding = True

    @classmethod
    def check_settings(cls, settings: FitSettings, class_count: int = 0) -> None:
        super().check_settings(settings, class_count)
        if settings.booster == "none":
            raise InputError("method='none' with booster='none' leaves nothing to fit; set one of them")

    def fit(self, context: FitContext) -> list[str]:
        return []

    def forward(self, batch: Batch, options: ApplySettings) -> Rescored:
        return Rescored.from_result(batch.detections, batch.detections)
