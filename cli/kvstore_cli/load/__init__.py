"""The load test behind `kvstore load`. docs/load.md gives the method.

A *ramp* raises the number of users in *steps*, until first tokens come too late. It does so on two
*sides*: with the store and without it. A *hold* runs one step for longer, to confirm it.

    users.py                    who asks what, and when
    traced.py                   the same, with the prompts of a trace
    ramp.py                     which steps to run
    setups.py                   builds the sides, on modelled GPUs or on real engines:
      modelled.py, gpu.py, prefix_cache.py, gpu_sender.py
      real.py, http_sender.py
    records.py, counters.py     what is measured
    figures.py                  each step's figures, and the verdict
    report.py                   the report, through text.py, page.py, plots.py and paper.py
"""
