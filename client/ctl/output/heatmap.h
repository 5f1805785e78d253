/* Two maps side by side, of what is resident and of what is hot: layers down, experts across.
 * Where a model has more of either than there is room for, a cell stands for several. */
#pragma once

#include <stdio.h>

#include "proto/expertd.pb-c.h"

/* Takes at most `height` lines of `width` columns, its heading and legend included. */
void heatmap_draw(FILE *to, const Wire__Usage *usage, unsigned width, unsigned height);
