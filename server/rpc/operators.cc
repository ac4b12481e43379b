#include "server/rpc/operators.h"

#include <variant>
#include <vector>

#include "kernels/check/refuse.h"
#include "kernels/status_macros.h"
#include "proto/wire/kinds.h"

namespace attnd::rpc {
namespace {

Dense Read(const v1::Dense& proto) {
  return Dense{.causal = proto.causal(),
               .window = {proto.window(), proto.sink_tokens()},
               .softcap = proto.softcap()};
}

BlockSparse Read(const v1::BlockSparse& proto) {
  BlockSparse op;
  if (proto.has_block_size()) op.block_size = proto.block_size();
  return op;
}

absl::StatusOr<Hierarchical> Read(const v1::Hierarchical& proto) {
  if (!proto.has_keep_ratio()) {
    return Refuse("hierarchical.keep_ratio is missing. Set the share of blocks to keep, 0 to 1.");
  }
  Hierarchical op{.keep_ratio = proto.keep_ratio(),
                  .sink_frames = proto.sink_frames(),
                  .near_frames = proto.near_frames(),
                  .window = {proto.window(), proto.sink_tokens()}};
  if (proto.has_block_size()) op.block_size = proto.block_size();
  if (proto.has_frame_tokens()) op.frame_tokens = proto.frame_tokens();
  if (proto.has_keep_frames()) op.keep_frames = proto.keep_frames();
  return op;
}

std::vector<int32_t> Ints(const google::protobuf::RepeatedField<int32_t>& field) {
  return {field.begin(), field.end()};
}

Neighborhood Read(const v1::Neighborhood& proto) {
  return Neighborhood{.grid = Ints(proto.grid()),
                      .size = Ints(proto.size()),
                      .dilation = Ints(proto.dilation()),
                      .shift_borders = proto.shift_borders()};
}

SlidingTile Read(const v1::SlidingTile& proto) {
  SlidingTile op{.tile_tokens = proto.tile_tokens(),
                 .grid = Ints(proto.grid()),
                 .text_tokens = proto.text_tokens()};
  for (const v1::SlidingTile::Window& window : proto.windows()) {
    op.windows.push_back(Ints(window.size()));
  }
  return op;
}

VideoSparse Read(const v1::VideoSparse& proto) {
  VideoSparse op{.top_k = proto.top_k()};
  if (proto.has_block_size()) op.block_size = proto.block_size();
  return op;
}

Moba Read(const v1::Moba& proto) {
  Moba op{.chunk_tokens = proto.chunk_tokens(), .top_k = proto.top_k()};
  if (proto.has_threshold()) op.threshold = proto.threshold();
  return op;
}

DeltaRule Read(const v1::DeltaRule& proto) {
  return DeltaRule{.normalize_qk = proto.normalize_qk()};
}

absl::StatusOr<decltype(Operator::kind)> KindOf(const v1::Operator& proto) {
  switch (proto.kind_case()) {
    case v1::Operator::kDense:
      return Read(proto.dense());
    case v1::Operator::kNeighborhood:
      return Read(proto.neighborhood());
    case v1::Operator::kBlockSparse:
      return Read(proto.block_sparse());
    case v1::Operator::kHierarchical:
      return Read(proto.hierarchical());
    case v1::Operator::kVideoSparse:
      return Read(proto.video_sparse());
    case v1::Operator::kSlidingTile:
      return Read(proto.sliding_tile());
    case v1::Operator::kMoba:
      return Read(proto.moba());
    case v1::Operator::kLinear:
      return Linear();
    case v1::Operator::kGatedLinear:
      return GatedLinear();
    case v1::Operator::kDeltaRule:
      return Read(proto.delta_rule());
    case v1::Operator::KIND_NOT_SET:
      break;
  }
  return Refuse("op has no kind. This server has ", wire::KindNames(), ".");
}

void Write(const Dense& op, v1::Operator& proto) {
  v1::Dense& dense = *proto.mutable_dense();
  dense.set_causal(op.causal);
  dense.set_window(op.window.tokens);
  dense.set_sink_tokens(op.window.sink_tokens);
  dense.set_softcap(op.softcap);
}

void Write(const BlockSparse& op, v1::Operator& proto) {
  proto.mutable_block_sparse()->set_block_size(op.block_size);
}

void Write(const Hierarchical& op, v1::Operator& proto) {
  v1::Hierarchical& frames = *proto.mutable_hierarchical();
  frames.set_keep_ratio(op.keep_ratio);
  frames.set_block_size(op.block_size);
  frames.set_frame_tokens(op.frame_tokens);
  frames.set_keep_frames(op.keep_frames);
  frames.set_sink_frames(op.sink_frames);
  frames.set_near_frames(op.near_frames);
  frames.set_window(op.window.tokens);
  frames.set_sink_tokens(op.window.sink_tokens);
}

void Write(const Neighborhood& op, v1::Operator& proto) {
  v1::Neighborhood& near = *proto.mutable_neighborhood();
  near.mutable_grid()->Assign(op.grid.begin(), op.grid.end());
  near.mutable_size()->Assign(op.size.begin(), op.size.end());
  near.mutable_dilation()->Assign(op.dilation.begin(), op.dilation.end());
  near.set_shift_borders(op.shift_borders);
}

void Write(const SlidingTile& op, v1::Operator& proto) {
  v1::SlidingTile& tiles = *proto.mutable_sliding_tile();
  tiles.set_tile_tokens(op.tile_tokens);
  tiles.mutable_grid()->Assign(op.grid.begin(), op.grid.end());
  for (const std::vector<int32_t>& size : op.windows) {
    tiles.add_windows()->mutable_size()->Assign(size.begin(), size.end());
  }
  tiles.set_text_tokens(op.text_tokens);
}

void Write(const VideoSparse& op, v1::Operator& proto) {
  proto.mutable_video_sparse()->set_top_k(op.top_k);
  proto.mutable_video_sparse()->set_block_size(op.block_size);
}

void Write(const Moba& op, v1::Operator& proto) {
  v1::Moba& moba = *proto.mutable_moba();
  moba.set_chunk_tokens(op.chunk_tokens);
  moba.set_top_k(op.top_k);
  moba.set_threshold(op.threshold);
}

void Write(const Linear& /*op*/, v1::Operator& proto) { proto.mutable_linear(); }

void Write(const GatedLinear& /*op*/, v1::Operator& proto) { proto.mutable_gated_linear(); }

void Write(const DeltaRule& op, v1::Operator& proto) {
  proto.mutable_delta_rule()->set_normalize_qk(op.normalize_qk);
}

}  // namespace

absl::StatusOr<Operator> OperatorOf(const v1::Operator& proto) {
  Operator op{.dropout = proto.dropout(), .deterministic = proto.deterministic()};
  if (proto.has_scale()) op.scale = proto.scale();
  ATTND_ASSIGN_OR_RETURN(op.kind, KindOf(proto));
  return op;
}

v1::Operator ToProto(const Operator& op) {
  v1::Operator proto;
  std::visit([&proto](const auto& kind) { Write(kind, proto); }, op.kind);
  if (op.scale) proto.set_scale(*op.scale);
  proto.set_dropout(op.dropout);
  proto.set_deterministic(op.deterministic);
  return proto;
}

}  // namespace attnd::rpc
