// Takes three steps in a session of the server at ATTND_ADDRESS.

#include <attnd/client/cpp/client.h>
#include <attnd/kernels/status_macros.h>

#include <iostream>
#include <vector>

absl::Status Generate() {
  ATTND_ASSIGN_OR_RETURN(const attnd::Client client, attnd::Client::Connect());

  attnd::v1::LayerSpec layer;
  layer.mutable_op()->mutable_dense()->set_causal(true);
  layer.set_dtype(attnd::v1::DATA_TYPE_FLOAT32);
  layer.set_query_heads(4);
  layer.set_key_dim(64);
  ATTND_ASSIGN_OR_RETURN(attnd::Session session, client.CreateSession({layer}));

  const std::vector<float> values(4 * 64, 1);
  const attnd::TensorView x{
      .dtype = attnd::DType::kFloat32,
      .shape = {1, 1, 4, 64},
      .bytes = {reinterpret_cast<const std::byte*>(values.data()), values.size() * sizeof(float)}};
  for (int token = 0; token < 3; ++token) {
    ATTND_ASSIGN_OR_RETURN(const attnd::AttentionResult result,
                           session.Append(/*layer=*/0, {.q = x, .k = x, .v = x}));
    std::cout << session.length(0) << " " << attnd::ShapeString(result.out->shape) << "\n";
  }
  return absl::OkStatus();  // The session is deleted here.
}

int main() {
  const absl::Status status = Generate();
  if (!status.ok()) {
    std::cerr << attnd::GetErrorInfo(status).reason << ": " << status.message() << "\n";
  }
  return status.ok() ? 0 : 1;
}
