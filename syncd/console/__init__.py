"""What the command of `syncd run` prints, on its way from the command to the state directory.

    command ──► relay ──► where the output went before
                  └─────► scribe ──► transcript

The relay only moves bytes, and waits for nothing but the output's own destination. All that takes
time is the scribe's. Neither needs `syncd run` or the daemon, which reads the transcript's files.
"""
