import json
import sys

import loops
import nni

point = nni.get_next_parameter() | dict(*map(json.loads, sys.argv[2:]))  # fixed settings, if any
score = loops.run(sys.argv[1], point, lambda score, _: nni.report_intermediate_result(score))
nni.report_final_result(score)
