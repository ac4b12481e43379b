#include "server/rpc/operators.h"

#include <variant>
#include <vector>

#include "kernels/refuse.h"
#include "kernels/status_macros.h"
#include "server/rpc/known_fields.h"

namespace attnd::rpc {
namespace {

absl::StatusOr<Dense> FromProto(const v1::Dense& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("dense", proto));
  return Dense{.causal = proto.causal(),
               .window = {proto.window(), proto.sink_tokens()},
               .softcap = proto.softcap()};
}

absl::StatusOr<BlockSparse> FromProto(const v1::BlockSparse& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("block_sparse", proto));
  BlockSparse op;
  if (proto.has_block_size()) op.block_size = proto.block_size();
  return op;
}

absl::StatusOr<Hierarchical> FromProto(const v1::Hierarchical& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("hierarchical", proto));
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

absl::StatusOr<Neighborhood> FromProto(const v1::Neighborhood& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("neighborhood", proto));
  return Neighborhood{.grid = Ints(proto.grid()),
                      .size = Ints(proto.size()),
                      .dilation = Ints(proto.dilation()),
                      .shift_borders = proto.shift_borders()};
}

absl::StatusOr<SlidingTile> FromProto(const v1::SlidingTile& proto) {
  ATTND_RETURN_IF_ERROR(CheckKnown("sliding_tile", proto));
  SlidingTile op{.tile_tokens = proto.tile_tokens(),
                 .grid = Ints(proto.grid()),
                 .text_tokens = proto.text_tokens()};
  for (const v1::SlidingTile::Window& window : proto.windows()) {
    ATTND_RETURN_IF_ERROR(CheckKnown("sliding_tile.windows", window));
    op.windows.push_back(Ints(window.size()));
  }
  return op;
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

}  // namespace

absl::StatusOr<Operator> OperatorOf(const v1::Operator& proto) {
  Operator op;
  if (proto.has_scale()) op.scale = proto.scale();
  if (proto.has_dense()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.dense()));
  } else if (proto.has_block_sparse()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.block_sparse()));
  } else if (proto.has_hierarchical()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.hierarchical()));
  } else if (proto.has_neighborhood()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.neighborhood()));
  } else if (proto.has_sliding_tile()) {
    ATTND_ASSIGN_OR_RETURN(op.kind, FromProto(proto.sliding_tile()));
  } else {
    return Refuse(
        CheckKnown("op", proto).ok() ? "op has no kind" : "op is of an unknown kind",
        ". This server has dense, neighborhood, block_sparse, hierarchical and sliding_tile.");
  }
  ATTND_RETURN_IF_ERROR(CheckKnown("op", proto));
  return op;
}

v1::Operator ToProto(const Operator& op) {
  v1::Operator proto;
  std::visit(
      [&proto](const auto& kind) {
        if constexpr (requires { Write(kind, proto); }) Write(kind, proto);
      },
      op.kind);
  if (op.scale) proto.set_scale(*op.scale);
  return proto;
}

}  // namespace attnd::rpc
