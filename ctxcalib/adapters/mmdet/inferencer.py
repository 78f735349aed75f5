"""`probability` in the output of DetInferencer."""

from functools import wraps
from pathlib import Path
from typing import Any

import mmengine
from mmdet.apis import DetInferencer

_convert_prediction = DetInferencer.pred2dict


@wraps(_convert_prediction)
def _convert_with_probability(self: DetInferencer, data_sample: Any, pred_out_dir: str = "") -> dict[str, Any]:
    image_count = self.num_predicted_imgs
    result = _convert_prediction(self, data_sample, pred_out_dir)
    if "probability" in data_sample.get("pred_instances", ()):
        result["probability"] = data_sample.pred_instances.probability.tolist()
        if pred_out_dir:
            # DetInferencer has written this file without `probability`.
            stem = Path(data_sample.img_path).stem if "img_path" in data_sample else image_count
            mmengine.dump(result, mmengine.join_path(pred_out_dir, "preds", f"{stem}.json"))
    return result


def patch_inferencer() -> None:
    """Make DetInferencer's dicts and JSON files include `probability`, if the detections have it."""
    DetInferencer.pred2dict = _convert_with_probability
