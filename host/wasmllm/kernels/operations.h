/* All of the arithmetic. Each instruction set includes it, and supplies the primitives. */
#pragma once

#include "attention.h"
#include "experts.h"
#include "multiply.h"
#include "pack.h"
#include "rows.h"

#define INSTRUCTION_SET(label)                       \
    {                                                \
        .name = label,                               \
        .pack = pack_rows,                           \
        .reduce = reduce_units,                      \
        .narrow = narrow_rows,                       \
        .adapt_gathered = adapt_gathered_rows,       \
        .operations = {[GATHER] = gather_rows,       \
                       [NORMALIZE] = normalize_rows, \
                       [MULTIPLY] = multiply_units,  \
                       [ANGLES] = angles_rows,       \
                       [REMEMBER] = remember_rows,   \
                       [ATTEND] = attend_units,      \
                       [AVERAGE] = average_rows,     \
                       [ROUTE] = route_rows,         \
                       [DISPATCH] = dispatch_units,  \
                       [CONSULT] = consult_units,    \
                       [COMBINE] = combine_rows},    \
    }
