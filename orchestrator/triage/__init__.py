"""Find out why the tests of a record failed, by running them again in other ways.

`investigation` leads: it has `survey` run the failures in bulk and cluster them, holds an `inquiry`
into each cluster, and returns `findings`. `remedies` turns those into a change to the matrix, which
`checking` tries out. `trials` runs every experiment.
"""
