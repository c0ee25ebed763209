"""The released rules that old checkpoints and programs name, in plain torch.

Their results are frozen, and only the table of rules imports them. ``fitted`` serves the two
oldest, and ``paced`` the other three. ``docs/older-rules.md`` describes all five.
"""
