"""MLA from its up-projections, in the absorbed or the expanded form."""
