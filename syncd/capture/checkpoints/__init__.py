"""The model of a save. Each question is answered in one module.

`grouping`: which files belong together? `evidence`: is it whole? `resume`: which one does the
trainer get? None of them knows a framework; the kinds in `syncd.capture.kinds` only add evidence.
"""
