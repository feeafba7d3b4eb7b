"""One trial of `trialyard tune` on images: `trialyard-exec -m trialyard.tune.image_trial`."""

import nni

from trialyard.training import resolve
from trialyard.training.images.recipe import Recipe
from trialyard.training.images.training import train_and_score
from trialyard.trial import Trial

if __name__ == "__main__":
    with Trial() as trial:
        recipe = resolve(Recipe, nni.get_next_parameter())
        result = train_and_score(recipe, report=nni.report_intermediate_result)
        nni.report_final_result(result)
        trial.finish(result)
