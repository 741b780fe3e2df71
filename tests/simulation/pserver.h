#pragma once

#include "pserver/core/host.h"
#include "tests/simulation/process.h"

namespace gradwire::simulation {

// The production Host on the simulated network and disk, in place of a pserver::Service.
class Pserver : public Process {
 public:
  Pserver(World& world, uint32_t index) : Process(world), index_(index) {}

  void Accept(const std::shared_ptr<Connection>& connection);
  void Terminate() override {
    Run([this] { Apply(host_->Stop(now(), "SIGTERM")); });
  }

  bool dies_while_moving = false;

 private:
  void OnBoot() override;
  void Tick() override { Apply(host_->Tick(now())); }
  void Apply(pserver::Effects effects);
  void SendFetch(const pserver::Fetch& fetch);

  const uint32_t index_;
  std::unique_ptr<pserver::Host> host_;
  StreamId last_stream_ = 0;
};

}  // namespace gradwire::simulation
