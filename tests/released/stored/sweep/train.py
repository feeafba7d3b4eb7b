import os
import pathlib
import sys
import time

x, out = int(sys.argv[1]), pathlib.Path(sys.argv[2])
(out / "model.txt").write_text(str(x))
print(f"epoch 1 acc={x / 20}")
while os.environ["NNI_TRIAL_SEQ_ID"] == "4" and "HOLD" in os.environ:
    time.sleep(0.1)
print(f"epoch 2 acc={x / 10}")
