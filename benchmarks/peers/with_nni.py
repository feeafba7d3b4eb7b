import sys

import loops
import nni

point = nni.get_next_parameter()
score = loops.run(sys.argv[1], point, lambda score, _: nni.report_intermediate_result(score))
nni.report_final_result(score)
