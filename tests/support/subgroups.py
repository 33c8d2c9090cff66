"""Shuffles and cooperative matrices in plain OpenCL C, for a device that has neither."""

import dataclasses
import re

USED = re.compile(r"\b(from_item\d*|subgroup_index)\(")

# A work-item holds sums that are a sub-group's size apart. An operand is only its place.
_MATRICES = """
typedef struct { __local const uchar* start; int pitch; bool by_rows; } operand;
typedef struct { SUM of[ROWS * COLUMNS / SIZE]; } sums;
#define subgroup_index() ((int)get_local_id(0) / SIZE)
#define load_by_rows(x, tile, slot, pitch) x = (operand){(__local uchar*)&tile[slot], pitch, true}
#define load_by_columns(x, tile, slot, pitch) load_by_rows(x, tile, slot, pitch), x.by_rows = false
#define zero_sums(type) (sums){{0}}
#define EACH_SUM for (int i = 0, at = get_local_id(0) % SIZE; at < ROWS * COLUMNS; i++, at += SIZE)
SUM element(operand x, int row, int column, char sign) {
    __local const uchar* line = x.start + 16 * x.pitch * (x.by_rows ? row : column);
    int i = x.by_rows ? column : row;
    if (sign != 's' && sign != 'u') return vload_half(i, (__local const half*)line);
    return sign == 's' ? (char)line[i] : line[i];
}
__attribute__((noinline)) sums multiply_matrices(operand a, operand b, sums c) {
    EACH_SUM for (int k = 0; k < DEPTH; k++)
        c.of[i] += element(a, at / COLUMNS, k, SIGN_A) * element(b, k, at % COLUMNS, SIGN_B);
    return c;
}
void store_by_rows(sums c, __local uint4* tile, int slot, int pitch) {
    EACH_SUM ((__local SUM*)(tile + slot + at / COLUMNS * pitch))[at % COLUMNS] = c.of[i];
}
"""
# As on a GPU, a work-item outside the sub-group cannot be reached.
_SHUFFLES = """
uint4 swapped(__local uint4* swap, uint4 words, int item) {
    barrier(CLK_LOCAL_MEM_FENCE);
    swap[get_local_id(0)] = words;
    barrier(CLK_LOCAL_MEM_FENCE);
    return swap[get_local_id(0) / SIZE * SIZE + (item & (SIZE - 1))];
}
#define from_item(words, item) swapped(swap, (uint4)(words), item).x
#define from_item2(words, item) swapped(swap, (uint4)(words, words), item).xy
#define from_item4(words, item) swapped(swap, words, item)
"""


def emulated(dialect, kernel, limits):
    assert kernel.group_size % limits.subgroup_size == 0, kernel.name
    words, local = f"#define SIZE {limits.subgroup_size}\n", kernel.local_memory
    if found := re.search(r"matrix_sums_(\w+)", kernel.body):
        (shape,) = (x for x in limits.matrix_shapes if x.operands == found[1])
        kind = shape.operands
        names = {
            **{"ROWS": shape.rows, "COLUMNS": shape.columns, "DEPTH": shape.depth},
            **{"SUM": "float" if kind == "half" else "int", f"matrix_sums_{kind}": "sums"},
            **{"SIGN_A": repr(kind[0]), "SIGN_B": repr(kind[1])},
            **{f"matrix_{side}_{kind}": "operand" for side in "ab"},
        }
        words += "".join(f"#define {x} {y}\n" for x, y in names.items()) + _MATRICES
    else:
        words += _SHUFFLES
        local += f"\nGROUP_SHARED uint4 swap[{kernel.group_size}];"
    # The prefix hides the word from the dialect, which would define it its own way.
    body = kernel.body.replace("from_item", "plain_from_item")
    source = dialect.source(dataclasses.replace(kernel, body=body, local_memory=local))
    return words + source.replace("plain_", "")
