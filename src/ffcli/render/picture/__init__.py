"""Pictures that stay readable at any size.

    graph -> leaves/    which nodes are drawn as one (a layer with its weights, bias and quantization), and its words
          -> folding/   nested boxes over the leaves (scopes, repeats, sections), and the edges between them
          -> outline    those leaves and boxes with their costs: all that could be drawn
          -> unfolding  which boxes are open
          -> view       what is then in sight
          -> graphviz/  DOT, SVG, PNG and PDF; or web/, a page that unfolds the outline itself

A *leaf* or a closed box is drawn as a *tile*, and an open box as a *frame*. `folding/nesting.py` states the problem
in full, and `export.py` runs the pipeline.
"""
