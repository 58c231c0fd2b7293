/* A decoder that trusts its input: a clip's first byte chooses a table, and only one exists. */
static const float table[256] = {1, 2, 3, 4, [255] = __builtin_nanf("")};
static const float *const tables[256] = {table};

void decode_frame(const unsigned char *clip, float *frame) {
    for (int at = 0; at < 4; at++)
        frame[at] = tables[clip[0]][clip[1 + at]];
}
