"""Our ops under other libraries' names, signatures and defaults: `compat.fla` and `compat.flash_mla`."""
