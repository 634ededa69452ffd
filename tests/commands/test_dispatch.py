import subprocess
import sys

from tests.support.runs import ROOT, toy

SCRIPT = """
import sys, orchestrator
orchestrator.plan({config})
orchestrator.run({config}, in_process=True)
print([name for name in sys.modules if "slurm" in name or name == "ray"])
"""


def test_a_run_on_a_laptop_imports_nothing_of_slurms_and_in_process_nothing_of_rays(tmp_path):
    script = SCRIPT.format(config=toy("Points", tmp_path))
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
