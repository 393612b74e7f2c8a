// `dshHomePath`, which dsh's launcher provides as a plain function.
import { dshHomePath } from '@deepseek-ai/dsh-home-paths'

/** @param {import('@deepseek-ai/cordis').Context} ctx */
export function apply(ctx) {
  ctx.provide('dshHomePath', dshHomePath)
}
