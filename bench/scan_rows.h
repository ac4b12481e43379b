// The recurrent operators' share of bench/rows.h.

#ifndef ATTND_BENCH_SCAN_ROWS_H_
#define ATTND_BENCH_SCAN_ROWS_H_

#include <vector>

#include "bench/rows.h"

namespace attnd::bench {

std::vector<Row> ScanRows();

}  // namespace attnd::bench

#endif  // ATTND_BENCH_SCAN_ROWS_H_
