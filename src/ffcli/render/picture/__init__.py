"""Pictures that stay readable at any size.

    graph -> imported  layers in place of an exporter's primitives, and the branches of each If
          -> layers    which nodes are drawn as one: a layer with its weights, its bias and its quantization
          -> leaves    what each of those says, and what it reads
          -> order     one order for them, in which like blocks read alike and scopes are not interleaved
          -> folding   nested boxes over that order: scopes, repeats and sections
          -> edges     the edges that are left when each repeat is drawn once, and which copies they join
          -> view      the boxes that are open
          -> dot, page Graphviz's language, or a web page

`folding` states the problem in full, and `export` runs the pipeline.
"""
