"""Why a system fails: failure modes, replays, shrinking and risk.

Import from `falsifier`, or from the modules here. This file imports none of them, so that `show` loads no scikit-learn.
"""
