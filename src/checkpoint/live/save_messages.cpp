#include "checkpoint/live/save_messages.h"

#include <algorithm>

#include "checkpoint/formats/json.h"
#include "checkpoint/transfer/boxes.h"
#include "plan/move/cover.h"

namespace restride::checkpoint {
namespace {

std::string pack(const Json& message) {
  std::string bytes;
  Json::to_cbor(message, bytes);
  return bytes;
}

/// As bytes, since a path need not be UTF-8.
Json path_json(const Path& path) {
  return Json::binary({path.native().begin(), path.native().end()});
}

Path path_in(const Json& bytes) {
  return std::string(bytes.get_binary().begin(), bytes.get_binary().end());
}

/// Its start and its shape.
Json box_json(const Box& box) { return Json::array({to_json(box.start), to_json(box.shape)}); }

void add_boxes(Catalog& catalog, CatalogTensor& tensor, const Json& boxes, int64_t rank) {
  for (const Json& box : boxes) {
    plan::Region region = plan::to_region({as_dims(box[0]).value(), as_dims(box[1]).value()});
    tensor.pieces.push_back({catalog.intern(std::move(region)), static_cast<size_t>(rank), 0});
  }
}

void merge_tensors(const Json& tensors, int64_t rank, Catalog& all) {
  for (const auto& [name, own] : tensors.items()) {
    const CatalogTensor described{own[0].get<DType>(), as_dims(own[1]).value(), {}};
    CatalogTensor& tensor = all.tensors.try_emplace(name, described).first->second;
    RESTRIDE_CHECK(
        tensor.dtype == described.dtype && tensor.shape == described.shape,
        "save: tensor {} is {} {} on rank {} and {} {} on rank {}; a plain tensor is the "
        "same on all ranks",
        quote(name), to_string(tensor.dtype), to_string(tensor.shape), tensor.pieces[0].file,
        to_string(described.dtype), to_string(described.shape), rank);
    add_boxes(all, tensor, own[2], rank);
  }
}

Keys keys_in(const Json& list) {
  Keys keys;
  for (const Json& key : list) {
    key.is_string() ? keys.emplace_back(key.get<std::string>())
                    : keys.emplace_back(key.get<int64_t>());
  }
  return keys;
}

void check_whole(const std::string& name, const CatalogTensor& tensor) {
  const plan::Cover cover = plan::find_cover(tensor.shape, tensor.regions());
  if (cover.gap) {
    fail("save: tensor {} of shape {} is not whole: no shard holds {}; all its ranks must save it",
         quote(name), to_string(tensor.shape), to_string(plan::to_region(*cover.gap)));
  }
  RESTRIDE_CHECK(!cover.too_fragmented,
                 "save: the shards of tensor {} cut it into more than {} boxes", quote(name),
                 plan::Cover::kMaxCells);
}

}  // namespace

std::string describe_state(const Catalog& state, const Path& destination) {
  Json message = {{"path", path_json(destination)},
                  {"tensors", Json::object()},
                  {"items", Json::object()},
                  {"keys", Json::object()}};
  for (const auto& [name, tensor] : state.tensors) {
    Json boxes = Json::array();
    for (const StoredShard& shard : tensor.pieces) {
      for (const Box& box : boxes_of(*shard.region)) boxes.push_back(box_json(box));
    }
    if (boxes.empty()) {
      boxes.push_back(box_json(Box::whole(Dims::filled(tensor.shape.size(), 0))));
    }
    message["tensors"][name] = {tensor.dtype, to_json(tensor.shape), std::move(boxes)};
  }
  for (const auto& [name, item] : state.items) message["items"][name] = item.read().size();
  for (const auto& [name, keys] : state.keys) {
    Json& list = message["keys"][name];
    for (const auto& key : keys) std::visit([&](const auto& own) { list.push_back(own); }, key);
  }
  return pack(message);
}

MergedState merge_states(std::span<const std::string> described, const Path& destination) {
  MergedState all;
  std::map<std::string, ItemToWrite> items;
  for (int64_t rank = 0; rank < std::ssize(described); ++rank) {
    const Json message = Json::from_cbor(described[rank]);
    const Path theirs = path_in(message["path"]);
    RESTRIDE_CHECK(
        theirs / "" == destination / "",
        "save: rank 0 saves to {} and rank {} to {}; name one folder, or pass no_dist=True",
        quote(destination.native()), rank, quote(theirs.native()));
    merge_tensors(message["tensors"], rank, all.catalog);
    for (const auto& [name, size] : message["items"].items()) {
      items.try_emplace(name, ItemToWrite{name, rank, size.get<int64_t>()});
    }
    for (const auto& [name, list] : message["keys"].items()) {
      if (!all.catalog.keys.contains(name)) all.catalog.keys[name] = keys_in(list);
    }
  }
  for (auto& [name, item] : items) {
    RESTRIDE_CHECK(!all.catalog.tensors.contains(name), "save: {} is a tensor on some ranks only",
                   quote(name));
    all.items.push_back(std::move(item));
  }
  for (const std::string* name : all.catalog.distinctly_cut()) {
    check_whole(*name, all.catalog.tensors.at(*name));
  }
  return all;
}

std::vector<std::string> describe_shares(const MergedState& all, const Path& folder,
                                         ChunkedFiles files) {
  std::vector<Json> shares(files.num_ranks, {{"folder", path_json(folder)},
                                             {"first", files.first_number},
                                             {"tensors", Json::object()},
                                             {"items", Json::array()}});
  for (const auto& [name, tensor] : all.catalog.tensors) {
    for (const StoredShard& shard : tensor.pieces) {
      const Box box = tensor.size_bytes() > 0 ? bounds(*shard.region) : Box::whole(tensor.shape);
      shares[shard.file]["tensors"][name].push_back(box_json(box));
    }
  }
  for (const ItemToWrite& item : all.items) shares[item.rank]["items"].push_back(item.name);
  std::vector<std::string> messages(shares.size());
  std::ranges::transform(shares, messages.begin(), pack);
  return messages;
}

SaveShare read_share(const std::string& message, const Catalog& state, int64_t rank) {
  const Json json = Json::from_cbor(message);
  SaveShare share{path_in(json["folder"]), json["first"].get<int64_t>(), {}, {}};
  for (const auto& [name, boxes] : json["tensors"].items()) {
    const CatalogTensor& held = state.tensors.at(name);
    CatalogTensor& tensor = share.target.tensors[name] = {held.dtype, held.shape, {}};
    add_boxes(share.target, tensor, boxes, rank);
  }
  for (const std::string name : json["items"]) {
    const auto bytes = std::make_shared<const std::string>(state.items.at(name).read());
    share.items.push_back({name, rank, std::ssize(*bytes), bytes});
  }
  return share;
}

}  // namespace restride::checkpoint
